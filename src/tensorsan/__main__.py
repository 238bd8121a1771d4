"""`python -m tensorsan`."""

from tensorsan._cli import main

main()
