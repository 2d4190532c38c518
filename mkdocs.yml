site_name: kspd
site_description: Tell near-identical things apart in photographs.
use_directory_urls: false # So that site/index.html also works without a server.

theme:
  name: material
  font: false # Load nothing from other sites.
  features: [content.code.copy, navigation.footer, navigation.sections]

extra_css: [site.css]
plugins: [search]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

validation:
  absolute_links: warn
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn

nav:
  - Start: index.md
  - install.md
  - concepts.md
  - Walkthroughs:
      - A shop's products: walkthroughs/shop.md
      - KSPD against your pooling: walkthroughs/compare.md
      - Unlabelled photographs: walkthroughs/unlabelled.md
  - Guides:
      - data.md
      - recipes.md
      - measuring.md
      - pools.md
      - indexes.md
      - recognition.md
      - catalogue.md
      - keeping.md
      - audit.md
      - serving.md
      - deploying.md
      - milvus.md
      - extending.md
      - gpu.md
      - distributed.md
  - Reference:
      - Commands: reference/commands.md
      - Python API: reference/python.md
      - Pool options: reference/pools.md
      - formats.md
      - accuracy.md
      - benchmarks.md
      - mathematics.md
      - architecture.md
