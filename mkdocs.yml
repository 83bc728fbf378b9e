# The manual as a site: `make docs` writes it to site/. docs/hooks.py adds the pages that are made at build time.
site_name: openrlhf-purm
use_directory_urls: false # So that site/index.html also opens straight from the disk.
exclude_docs: |
  hooks.py
  __pycache__/
not_in_nav: /source/
hooks: [docs/hooks.py]
watch: [README.md, CONTRIBUTING.md, CHANGELOG.md, openrlhf_purm]

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Reward models:
      - Data: data.md
      - Training: training.md
      - Methods and penalties: methods.md
      - Audit: audit.md
  - Training a policy:
      - PPO: ppo.md
      - Gold and judges: judges.md
      - Agents and tools: agents.md
      - GPU memory: memory.md
      - Clusters: clusters.md
      - Serving: serving.md
      - TRL and verl: trainers.md
  - Evidence:
      - Hacking: hacking.md
      - Speed: speed.md
      - Benchmarks: benchmarks.md
  - Reference:
      - Commands and flags: commands.md
      - Python interface: python.md
      - File formats: formats.md
      - Glossary: glossary.md
  - Project:
      - Architecture: architecture.md
      - Contributing: contributing.md
      - Changelog: changelog.md

theme:
  name: material
  font: false # The theme would otherwise load its fonts from Google.
  features: [navigation.sections, navigation.footer, content.code.copy]
extra_css: [site.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      # The anchors that a git host gives, so that one link works in both places.
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            filters: ["!^_", "^__call__$"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

# Under --strict, each of these warnings fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
