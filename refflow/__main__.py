"""`python -m refflow`."""

from refflow.cli import main

if __name__ == "__main__":
    main()
