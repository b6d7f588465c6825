dataset_name: three
graph:
  nodes: [{num: 3}]
  edges: [{format: csv, path: edges.csv}]
feature_data:
  - {domain: node, name: x, format: numpy, path: x.npy, unit: m}
tasks:
  - name: classify
    train_set:
      - data: [{name: seeds, format: numpy, path: train.npy}]
