site_name: attnkit
site_dir: build/docs
theme: readthedocs

nav:
  - index.md
  - Models and programs: [patch.md, transformers.md, flash_attn_drop_in.md, ascend.md, devices.md, sdpa.md, training.md, distributed.md]
  - Operators: [flash_attn.md, unpad_flash_attention.md, sparse.md, flex_attention.md, quantisation.md, serving.md, planner.md, norm.md, linear.md, rope.md, mla.md]
  - Reference: [api.md, cli.md, settings.md, platforms.md, gpu.md, performance.md, glossary.md]
  - The code: [tutorial.md, architecture.md]

# Links to the source lead outside the site. The tests follow every link.
validation:
  links:
    not_found: ignore
    anchors: ignore

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_section_style: list
            heading_level: 3
            overloads_only: false
            separate_signature: true
            show_overloads: false
            show_root_heading: true
            show_source: false
            show_signature_annotations: true
