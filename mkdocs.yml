site_name: cumulon
site_description: Large NumPy programs on spot machines, at a known cost and risk
site_dir: build/manual
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
exclude_docs: |
  /site/*.py
  __pycache__/
hooks:
  - docs/site/hooks.py
watch: [README.md, CHANGELOG.md]

theme:
  name: material
  font: false # Web fonts would need the network.
  icon: {logo: material/weather-cloudy}
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - media: "(prefers-color-scheme)"
      toggle: {icon: material/brightness-auto, name: Use the light theme}
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: {icon: material/brightness-7, name: Use the dark theme}
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: {icon: material/brightness-4, name: Follow the system's theme}
plugins:
  - search:
      separator: '[\s\-.,:;=()\[\]"`/]+' # So that "pca" finds cm.algorithms.pca.
  - offline
extra:
  generator: false
  polyfills: [site/iframe-worker.js]
extra_css: [site/manual.css]

markdown_extensions:
  - def_list
  - mkdocs-click
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
      # The same anchors as on GitHub, where the pages are read too.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

nav:
  - Start:
      - Overview: index.md
      - Tutorial: tutorial.md
      - Coming from NumPy or Dask: coming-from.md
      - When not to use cumulon: when-not.md
      - Glossary: glossary.md
  - Write a program:
      - Your NumPy code: numpy.md
      - Language: language.md
      - Files: files.md
      - Algorithms: algorithms.md
      - Graphs: graphs.md
  - Plan it:
      - Planning: planning.md
      - Reports: reports.md
      - Markets: markets.md
      - Machines: machines.md
      - The cost model: model.md
  - Run it:
      - Running: running.md
      - Clusters: clusters.md
      - EC2: ec2.md
      - The queue: queue.md
  - Reference:
      - Commands: reference/commands.md
      - Planning and running: reference/planning.md
      - Matrices: reference/matrices.md
      - cm.linalg: reference/linalg.md
      - cm.random: reference/random.md
      - cm.algorithms: reference/algorithms.md
      - What releases keep: interface.md
      - Measured results: results.md
      - Changelog: changelog.md
  - For maintainers:
      - Architecture: architecture.md
      - Design: design.md
      - Stored formats: formats.md
      - The paper's experiments: paper.md
      - Hourglass's experiments: hourglass.md
