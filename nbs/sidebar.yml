# The pages of the site. tests/course/test_site.py checks that no lesson, guide or public module is missing.
website:
  sidebar:
    contents:
      - index.ipynb
      - section: Core lessons
        contents:
          - lessons/00_first_fine_tune.ipynb
          - lessons/01_what_fine_tuning_does.ipynb
          - lessons/02_full_fine_tuning.ipynb
          - lessons/03_qlora_translation.ipynb
          - lessons/04_did_it_work.ipynb
          - lessons/05_memory_and_speed.ipynb
          - lessons/06_your_own_data.ipynb
      - section: Electives
        contents:
          - lessons/07_seq2seq.ipynb
          - lessons/08_long_context.ipynb
          - lessons/09_router.ipynb
          - lessons/10_preferences.ipynb
          - lessons/11_replacing_an_api.ipynb
          - lessons/12_tool_calls.ipynb
      - section: Recipes
        contents:
          - api/recipes/lora.ipynb
          - api/recipes/full.ipynb
          - api/recipes/translation.ipynb
          - api/recipes/seq2seq/seq2seq.ipynb
          - api/recipes/long_context/long_context.ipynb
          - api/recipes/router/router.ipynb
          - api/recipes/preference/preference.ipynb
      - section: Guides
        contents:
          - guides/data.ipynb
          - guides/scoring.ipynb
          - guides/customizing.ipynb
          - guides/models.ipynb
          - guides/hardware.ipynb
          - guides/devices.ipynb
          - guides/runs.ipynb
          - guides/export.ipynb
          - guides/replacing.ipynb
          - guides/tools.ipynb
          - guides/troubleshooting.ipynb
          - guides/architecture.ipynb
          - guides/contributing.ipynb
      - section: Results
        contents:
          - guides/results.ipynb
          - guides/results_memory.ipynb
          - guides/results_speed.ipynb
      - section: API reference
        contents:
          - api/ft.ipynb
          - api/recipes/recipes.ipynb
          - api/runs.ipynb
          - api/settings.ipynb
          - api/recipe.ipynb
          - api/errors.ipynb
          - section: Data
            contents:
              - api/data/data.ipynb
              - api/templates/templates.ipynb
              - api/viewer.ipynb
              - api/batching/batching.ipynb
              - api/checks/checks.ipynb
              - api/checks/report.ipynb
              - api/preparation.ipynb
          - section: Models and training
            contents:
              - api/runtime/runtime.ipynb
              - api/models/models.ipynb
              - api/adapters.ipynb
              - api/planning/planning.ipynb
              - api/training/training.ipynb
              - api/run_folder/run_folder.ipynb
              - api/pipeline.ipynb
          - section: Measuring
            contents:
              - api/generation/generation.ipynb
              - api/generation/decoding.ipynb
              - api/generation/drafting.ipynb
              - api/metrics.ipynb
              - api/evaluation/evaluation.ipynb
              - api/evaluation/mistakes.ipynb
              - api/prompting.ipynb
          - section: Using a run
            contents:
              - api/predicting.ipynb
              - api/chat.ipynb
              - api/export/export.ipynb
              - api/export/server.ipynb
              - api/cli/cli.ipynb
          - section: Replacing an API call
            contents:
              - api/labelling.ipynb
              - api/auditing.ipynb
              - api/constraints.ipynb
              - api/evaluation/confidence.ipynb
              - api/teachers.ipynb
          - section: Lessons
            contents:
              - api/course/course.ipynb
