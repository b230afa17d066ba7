"""The ``voi-torch`` command."""

import re
import sys
from collections.abc import Sequence

lazy import gymnasium as gym

from voi_torch.cli.settings import read_settings
lazy from voi_torch.cli.job import run  # Help and mistakes in the flags need not wait for PyTorch.


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    try:
        settings = read_settings(arguments)
        print(run(settings))
    except SystemExit:  # Help. The next clause would import Gymnasium.
        raise
    except (ValueError, TypeError, RuntimeError, OSError, gym.error.Error) as error:
        # The library's messages name keyword arguments, which are flags here.
        message = re.sub(r"\b(action|max)_(bins|states)=", r"--\1-\2 ", str(error))
        print(f"voi-torch: error: {message}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("voi-torch: interrupted", file=sys.stderr)
        return 130
    return 0
