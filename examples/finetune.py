"""Train any kind of model further on another text, into a new run that resumes like any other.

    python examples/finetune.py --checkpoint out --data other.txt --out out-other

It takes the flags of `gpt.py train`. The model's shape comes from the checkpoint; steps and regularization are scaled
to the new text.
"""

from functools import partial

import common
import gpt
import models
import tuning


def main() -> None:
    parser = common.build_parser(__doc__, partial(tuning.finetune, models.load))
    tuning.add_flags(parser)
    common.add_model_flag(parser)
    gpt.run_command(parser)


if __name__ == "__main__":
    main()
