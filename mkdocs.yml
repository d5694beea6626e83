# `make docs` builds this.
site_name: pillion
site_dir: target/site
strict: true
hooks: [scripts/site_sources.py]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [client-py/python]
          options:
            # From the source alone, so that the site needs no Rust.
            allow_inspection: false
            # A step's options are documented keywords of `**options`.
            docstring_options: { warn_missing_types: false, warn_unknown_params: false }
            filters: ["!^_", "^__call__$"]
            inherited_members: true
            members_order: source
            separate_signature: true
            show_signature_annotations: true
            show_if_no_docstring: true
            show_root_toc_entry: false
            show_source: false

nav:
  - index.md
  - install.md
  - Guides: [guides/share.md, guides/call.md, guides/sidecar.md]
  - Clients:
      - onnxruntime.md
      - calls.md
      - python.md
      - python-reference.md
      - c.md
      - rust.md
      - gateway.md
      - sequences.md
      - pipelines.md
  - Serving: [configuration.md, batching.md, tuning.md, sharing.md, gpus.md, compiling.md]
  - Migrating: [repositories.md, python-backend.md, frigate.md]
  - Operating:
      - deployment.md
      - monitoring.md
      - supervision.md
      - security.md
      - limits.md
      - troubleshooting.md
  - The project: [performance.md, architecture.md, testing.md]
