"""Sends one photo by each kind of route, and prints what that costs and finds."""

import argparse

import splitwire

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("server", metavar="HOST:PORT")
parser.add_argument("photo")
args = parser.parse_args()

for route in ("split", "lossless", "image:jpeg-75", "local"):
    with splitwire.Client(args.server, route=route) as client:
        found = client.detect(args.photo)
    print(f"{found.route:<14}{found.wire_bytes:>10,} bytes  {', '.join(sorted(found.labels))}")
