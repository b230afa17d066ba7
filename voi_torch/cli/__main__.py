import sys

from voi_torch.cli import main

sys.exit(main())
