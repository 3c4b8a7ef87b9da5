site_name: jops
theme: readthedocs
nav:
  - index.md
  - reference.md
  - shapes.md
  - errors.md
  - random.md
  - devices.md
  - porting.md
  - performance.md
  - architecture.md
validation:
  anchors: warn
  omitted_files: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            heading_level: 3
