site_name: perdure
site_dir: build/site
theme: readthedocs
strict: true
hooks: [scripts/site_links.py]
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            inherited_members: true
            merge_init_into_class: true
            show_bases: false
            show_root_heading: true
            show_source: false
nav:
  - Start:
      - index.md
      - tutorial.md
      - concepts.md
      - guarantees.md
      - limits.md
      - comparison.md
  - "Guides: writing charts":
      - python.md
      - charts.md
      - data.md
      - xstate.md
      - recipes.md
  - "Guides: finding faults":
      - testing.md
      - checking.md
      - proofs.md
      - diagrams.md
  - "Guides: in an application":
      - engine.md
      - events.md
      - finding.md
      - flow.md
      - long-work.md
      - django.md
      - brokers.md
  - Operating:
      - production.md
      - databases.md
      - service.md
      - inspector.md
      - repair.md
      - versions.md
      - private-data.md
  - Hosts:
      - hosts.md
      - temporal.md
      - inngest.md
      - rivet.md
      - own-host.md
  - Reference:
      - reference.md
      - command.md
      - http.md
      - benchmarks.md
      - architecture.md
