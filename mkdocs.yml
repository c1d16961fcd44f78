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
  - index.md
  - tutorial.md
  - Writing charts:
      - python.md
      - charts.md
      - xstate.md
      - recipes.md
      - long-work.md
  - Before it ships:
      - testing.md
      - checking.md
      - proofs.md
      - diagrams.md
  - In an application:
      - engine.md
      - finding.md
      - flow.md
      - django.md
      - http.md
      - brokers.md
      - private-data.md
  - Running it:
      - production.md
      - postgres.md
      - service.md
      - inspector.md
      - versions.md
      - command.md
  - Other hosts:
      - hosts.md
      - temporal.md
      - inngest.md
      - rivet.md
  - Reference:
      - api.md
      - reference.md
      - limits.md
  - Background:
      - guarantees.md
      - benchmarks.md
      - comparison.md
      - architecture.md
