# `make docs` builds the site. The hook adds the pages that are not under docs/, and
# takes the navigation from the README's table of pages.
site_name: keras-tfdata-patch
site_dir: build/site
use_directory_urls: false # So that it also opens from the disk.
strict: true
hooks:
  - tools/site_pages.py

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features:
    - content.code.copy
    - navigation.footer
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      # The anchors that GitHub makes.
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false
            docstring_options:
              warn_missing_types: false
            docstring_section_style: list
            extensions: [tools/site_pages.py]
            members: false
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
