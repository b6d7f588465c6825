dataset_name: three
feature_data:
- domain: node
  name: x
  format: numpy
  path: preprocessed/x.npy
  unit: m
tasks:
- name: classify
  train_set:
  - data:
    - name: seeds
      format: numpy
      path: preprocessed/train.npy
graph_topology:
  type: FusedCSCSamplingGraph
  path: preprocessed/fused_csc_sampling_graph.pt
include_original_edge_id: true
