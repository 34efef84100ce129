import sys

from splitwire._cli import main

sys.exit(main())
