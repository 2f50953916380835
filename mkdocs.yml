site_name: lightning-sgmcmc
site_description: Bayesian deep learning by stochastic-gradient MCMC
theme:
  name: readthedocs
  highlightjs: false  # It would be fetched from the network.
use_directory_urls: false  # So that the built pages also open from disk.

nav:
  - index.md
  - Tutorials:
      - tutorials/first-network.md
      - tutorials/own-priors.md
      - tutorials/comparing-samplers.md
  - Your own model:
      - own-module.md
      - losses.md
      - chains.md
      - fine-tuning.md
      - own-model.md
      - tables.md
      - predicting.md
  - Running:
      - models.md
      - samplers.md
      - auto.md
      - resuming.md
      - report.md
  - Checking:
      - diagnostics.md
      - warnings.md
  - Extending:
      - kernels.md
      - extending.md
      - run-format.md
      - development.md
  - Evidence:
      - results.md
      - speed.md
      - reproductions.md
  - reference.md

validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn

markdown_extensions:
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            members: false
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false
