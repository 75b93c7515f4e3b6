"""`distcore checkpoint`: look at, check and export a checkpoint."""

import argparse


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    subparsers.add_parser("checkpoint")
