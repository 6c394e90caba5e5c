# Switch on with `./run pre-commit install`. The hooks use the project's own environment.
repos:
  - repo: local
    hooks:
      - id: format
        name: ruff format
        entry: ./run ruff format
        language: system
        types: [python]
      - id: lint
        name: ruff check
        entry: ./run ruff check --fix
        language: system
        types: [python]
      - id: layers
        name: imports point down
        entry: ./run lint-imports
        language: system
        files: ^src/
        pass_filenames: false
      - id: stage-dependencies
        name: dvc.yaml's source dependencies
        entry: ./run pytest -n 0 -q tests/pipeline/test_stage_dependencies.py
        language: system
        files: ^(src/|stages/|dvc\.yaml$)
        pass_filenames: false
      - id: parameters-page
        name: docs/parameters.md
        entry: ./run python -m scripts.parameters_page
        language: system
        files: ^src/castscan/params/
        pass_filenames: false
