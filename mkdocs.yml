site_name: gbpipes
site_dir: build/site
hooks: [docs/hooks.py]
watch: [README.md, gbpipes]

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, toc.follow]

# Paths are from the top of the repository: see docs/hooks.py.
nav:
  - Home: README.md
  - Start:
      - docs/guide.md
      - tutorials/README.md
      - docs/pyg.md
      - docs/migration.md
  - Your data:
      - docs/files.md
      - docs/tables.md
      - docs/datasets.md
      - docs/features.md
      - docs/small-graphs.md
  - Training:
      - docs/sampling.md
      - docs/time.md
      - docs/models.md
      - docs/inference.md
      - docs/pipes.md
      - docs/fixed-shapes.md
      - docs/gpu.md
      - docs/scaling.md
  - Look-up:
      - docs/performance.md
      - docs/limits.md
      - docs/formats.md
  - API reference:
      - docs/reference/README.md
      - docs/reference/gbpipes.md
      - docs/reference/nn.md
      - docs/reference/pyg.md
      - docs/reference/testing.md
  - Development:
      - CONTRIBUTING.md
      - docs/architecture.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_options:
              warn_missing_types: false
              warn_unknown_params: false  # parameters with one meaning share an entry
            docstring_section_style: list
            extensions: [docs/docstrings.py]
            filters: ["!^_", "^__call__$"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
