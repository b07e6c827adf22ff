import sys

from tuner.cli.commands import main

sys.exit(main())
