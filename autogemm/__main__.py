import sys

from autogemm.cli import main

sys.exit(main())
