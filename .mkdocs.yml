site_name: fa_pymc
theme:
  name: readthedocs
  highlightjs: false
nav:
  - Getting started: index.md
  - A whole study: study.md
  - Fitting: fitting.md
  - Confirmatory models and groups: confirmatory.md
  - Regressions and covariates: regressions.md
  - Ordinal and non-normal data: non-gaussian.md
  - Bayesian workflow: bayesian.md
  - A structural model, step by step: structural-example.md
  - In your own model: own-models.md
  - Identification: identification.md
  - The command line and its reports: command-line.md
  - Files and large data: files.md
  - Coming from R or scikit-learn: other-tools.md
  - Mathematics: mathematics.md
  - Benchmarks: benchmarks.md
  - API reference: api.md
  - Architecture and contributing: architecture.md
  - Changelog: changelog.md
extra_css: [tables.css]
markdown_extensions:
  - pymdownx.superfences
validation:
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: numpy
            docstring_options:
              warn_unknown_params: false
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            members_order: source
