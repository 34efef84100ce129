"""Writes a CSV row for each object in some photos."""

import argparse
import csv
import sys

import splitwire

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("server", metavar="HOST:PORT")
parser.add_argument("photos", nargs="+")
args = parser.parse_args()

table = csv.writer(sys.stdout)
table.writerow(["photo", "label", "score", "x1", "y1", "x2", "y2"])
has_failed = False
with splitwire.Client(args.server) as client:
    # With video=False, no photo's result depends on the one before it.
    results = client.stream(args.photos, video=False, return_exceptions=True)
    for photo, found in zip(args.photos, results, strict=True):
        if isinstance(found, splitwire.SplitwireError):
            print(f"{photo} failed: {found}", file=sys.stderr)
            has_failed = True
            continue
        for label, score, box in zip(found.labels, found.scores, found.boxes, strict=True):
            table.writerow([photo, label, f"{score:.2f}", *(f"{edge:.0f}" for edge in box)])
sys.exit(1 if has_failed else 0)
