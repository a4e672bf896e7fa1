import sys

from onnxferry.cli import main

sys.exit(main())
