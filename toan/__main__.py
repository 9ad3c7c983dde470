import sys

from toan.cli import main

sys.exit(main())
