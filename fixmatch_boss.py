#!/usr/bin/env python3
from fixmatch_boss.cli.main import main

if __name__ == "__main__":
    main()
