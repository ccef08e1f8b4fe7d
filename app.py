"""What `python app.py [flags]` and Hugging Face Spaces run."""

import sys

from decoding_lab.cli import run

if __name__ == "__main__":
    sys.exit(run(["serve", *sys.argv[1:]]))
