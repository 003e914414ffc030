# `make docs` builds this. hooks.py gathers the pages, so the paths below start at the repository.
site_name: collector
docs_dir: ..
site_dir: ../../build/site
hooks: [hooks.py]
use_directory_urls: false  # so that the site also opens from a folder, with no server
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  highlightjs: false  # it would be fetched from elsewhere; Pygments colours the code instead
extra_css: [docs/site/style.css]

markdown_extensions:
  - tables
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [../..]
          options:
            extensions: [signatures.py]
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            show_if_no_docstring: false
            show_attribute_values: false
            inherited_members: true
            members_order: source
            group_by_category: false
            merge_init_into_class: true
            separate_signature: true
            docstring_section_style: list
            filters: ["!^_", "^__(getitem|iter|len)__$"]

nav:
  - Overview: README.md
  - Guides:
      - docs/guides/first-recording.md
      - docs/guides/ppo.md
      - docs/guides/language-models.md
      - docs/guides/robot-cameras.md
      - docs/guides/exploring.md
      - docs/guides/cluster.md
  - Recording:
      - docs/serve.md
      - docs/client.md
      - docs/vector.md
      - docs/gymnasium.md
      - docs/sb3.md
      - docs/pettingzoo.md
      - docs/cameras.md
      - docs/annotations.md
  - Training:
      - docs/live.md
      - docs/training.md
      - docs/torch.md
      - docs/examples.md
  - Stored data:
      - docs/datasets.md
      - docs/formats.md
      - docs/compact.md
      - docs/sources.md
      - docs/shards.md
      - docs/frames.md
      - docs/tensorize.md
      - docs/rerun.md
  - Other tools:
      - docs/lerobot.md
      - docs/parquet.md
      - docs/interop.md
      - docs/migrating.md
  - Running a service:
      - docs/operations.md
      - docs/deployment.md
      - docs/nats.md
      - docs/s3.md
      - docs/security.md
  - Look-up:
      - docs/api.md
      - docs/commands.md
      - docs/settings.md
      - docs/glossary.md
      - docs/guarantees.md
      - docs/evidence.md
      - docs/performance.md
      - CHANGELOG.md
  - Internals:
      - docs/architecture.md
      - CONTRIBUTING.md
      - Wire protocol:
          - proto/README.md
          - proto/blocks.md
          - proto/changed-words.md
          - proto/training.md
          - proto/nats.md
