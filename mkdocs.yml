site_name: pullback
site_description: Exact derivatives of NumPy and SciPy programs, compiled to native code
site_dir: build/site
use_directory_urls: false

theme:
  name: material
  font: false  # so that a page loads nothing from another host
  features: [content.code.copy, navigation.footer, navigation.tabs, search.highlight]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }

nav:
  - Home: index.md
  - Learning:
      - Tutorial: tutorial.md
      - manual.md
      - Gallery: examples.md
  - How-to:
      - Compile ordinary Python: script.md
      - Fit a model: fitting.md
      - Solve differential equations: integrate.md
      - Differentiate a solver: solutions.md
      - Solve sparse systems: sparse_systems.md
      - Get sparse Jacobians and Hessians: sparse_derivatives.md
      - Use less memory: memory.md
      - Check a gradient, find a NaN: checking.md
      - Record and call backward: tape.md
      - Build a network: networks.md
      - Train it: training.md
      - Save and load: saving.md
      - Use a GPU: gpu.md
      - Use many machines: distributed.md
      - Port from JAX, PyTorch or MXNet: porting.md
  - Reference:
      - glossary.md
      - NumPy: numpy.md
      - SciPy: scipy.md
      - conventions.md
      - lengths.md
      - dtypes.md
      - random.md
      - sparse.md
      - graph.md
  - Internals:
      - architecture.md
      - performance.md

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }

hooks: [tools/docs/hooks.py]

plugins:
  - search:
      separator: '[\s\-.,()]+'
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [tools/docs/public_names.py]
            docstring_style: null
            merge_init_into_class: true
            show_if_no_docstring: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false
