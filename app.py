"""What `python app.py [flags]` and Hugging Face Spaces run."""

import sys

from decoding_lab.cli import main

if __name__ == "__main__":
    main(["serve", *sys.argv[1:]])
