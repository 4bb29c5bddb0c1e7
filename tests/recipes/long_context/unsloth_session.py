"""What test_unsloth.py runs in a process of its own, because importing Unsloth patches transformers and TRL."""

import json
import sys
from unittest import mock

from ft_notebooks import cli


def main(command, other_settings):
    unsloth_was_imported = "unsloth" in sys.modules
    status = cli.main(command)  # which has to import Unsloth, and to do that first

    from unsloth import FastLanguageModel

    from ft_notebooks.recipes import long_context

    with (
        mock.patch.object(
            FastLanguageModel, "from_pretrained", wraps=FastLanguageModel.from_pretrained
        ) as load,
        mock.patch.object(
            FastLanguageModel, "get_peft_model", wraps=FastLanguageModel.get_peft_model
        ) as adapt,
    ):
        long_context.train(**other_settings, backend="unsloth")
    seen = {"load": load.call_args.kwargs, "adapt": adapt.call_args.kwargs}
    seen["load"]["token"] = seen["load"]["token"] == "hf_not_a_real_token"
    with open("seen.json", "w", encoding="utf-8") as file:
        json.dump({"imported_early": unsloth_was_imported, **seen}, file, default=str)
    return status


if __name__ == "__main__":
    sys.exit(main(*json.loads(sys.argv[1])))
