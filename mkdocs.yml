site_name: attnkit
site_dir: build/docs
theme: readthedocs

nav:
  - index.md
  - Speed up a model: [patch.md, transformers.md, sdpa.md]
  - Fine-tune: [finetuning.md, training.md]
  - Serve: [serving.md]
  - Run code written for other hardware: [flash_attn_drop_in.md, ascend.md, devices.md]
  - Try a new attention pattern: [flex_attention.md, sparse.md]
  - Call the operators: [flash_attn.md, quantisation.md, norm.md, linear.md, rope.md, mla.md, unpad_flash_attention.md, planner.md]
  - Scale out: [gpu.md, distributed.md]
  - Reference: [api.md, cli.md, settings.md, platforms.md, performance.md, benchmarks.md, glossary.md]
  - The code: [tutorial.md, architecture.md, triton.md]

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
