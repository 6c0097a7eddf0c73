# The settings of Zensical. `site_pages.py` copies them into build/, with the pages
# and the navigation.
site_name: keras-tfdata-patch
docs_dir: pages
site_dir: site
use_directory_urls: false # So that it also opens from the disk.

theme:
  font: false
  features:
    - content.code.copy
    - navigation.footer
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [..]
          options:
            allow_inspection: false
            docstring_options:
              warn_missing_types: false
            docstring_section_style: list
            extensions: [../tools/site_pages.py]
            members: false
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
