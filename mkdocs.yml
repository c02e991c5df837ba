# `mkdocs serve` shows the manual and the reference. tools/pages.py lists the pages.
site_name: keras_attn
strict: true
hooks: [tools/pages.py]
watch: [README.md, keras_attn]
extra_css: [site.css]
validation: {anchors: warn, unrecognized_links: warn, omitted_files: ignore}

theme:
  name: material
  font: false # The site fetches nothing from elsewhere.
  features: [content.code.copy, navigation.tabs, search.highlight]

markdown_extensions:
  - def_list
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      # As on GitHub, where the same pages are read.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

plugins:
  - search:
      separator: '[\s\-,:!=\[\]()"`/.]+|(?<=[a-z])(?=[A-Z])'
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [tools/reference.py]
            preload_modules: [keras_attn_command]
            docstring_style: null
            heading_level: 1
            merge_init_into_class: true
            members_order: source
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_heading: true
            show_root_full_path: false
            show_signature_annotations: true
            show_source: false
            line_length: 80
