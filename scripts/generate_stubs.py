"""Writes the gRPC stubs for proto/, or with --check compares them."""

import argparse
import sys
import tempfile
from pathlib import Path

from google.protobuf.descriptor_pb2 import FileDescriptorSet
from grpc_tools import protoc

ROOT = Path(__file__).resolve().parent.parent
STUB_FOLDER = ROOT / "common" / "splitwire_common" / "wire"
OIP_FOLDER = ROOT / "cloud" / "splitwire_cloud" / "oip"
OIP_PROTO = "inference/open_inference.proto"

# protoc's own module would register in the default pool, where tritonclient has the same names.
PRIVATE_MODULE = """\
# Generated from proto/{proto} by scripts/generate_stubs.py. Do not edit.
from google.protobuf import descriptor_pool, message_factory

DESCRIPTOR = descriptor_pool.DescriptorPool().AddSerializedFile({descriptor!r})
for _name, _message in DESCRIPTOR.message_types_by_name.items():
    globals()[_name] = message_factory.GetMessageClass(_message)
"""


def run_protoc(proto: str, *outputs: str) -> None:
    if protoc.main(["protoc", f"--proto_path={ROOT / 'proto'}", *outputs, str(ROOT / "proto" / proto)]):
        sys.exit("protoc failed")


def wire_stubs() -> dict[Path, str]:
    with tempfile.TemporaryDirectory() as folder:
        outputs = [f"--{kind}_out={folder}" for kind in ("python", "pyi", "grpc_python")]
        run_protoc("splitwire/v1/inference.proto", *outputs)
        # protoc derives Python's module names from the proto package, which is the SDK's name.
        return {
            STUB_FOLDER / path.name: path.read_text()
            .replace("from splitwire.v1 import", "from splitwire_common.wire import")
            .replace("'splitwire.v1.inference_pb2'", "'splitwire_common.wire.inference_pb2'")
            for path in Path(folder).rglob("*.py*")
        }


def oip_stubs() -> dict[Path, str]:
    with tempfile.TemporaryDirectory() as folder:
        descriptors = Path(folder) / "descriptors"
        run_protoc(OIP_PROTO, f"--pyi_out={folder}", f"--descriptor_set_out={descriptors}")
        (file,) = FileDescriptorSet.FromString(descriptors.read_bytes()).file
        (types,) = Path(folder).rglob("*.pyi")
        module = PRIVATE_MODULE.format(proto=OIP_PROTO, descriptor=file.SerializeToString())
        return {OIP_FOLDER / types.name: types.read_text(), OIP_FOLDER / f"{types.stem}.py": module}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    check = parser.parse_args().check
    for path, text in (wire_stubs() | oip_stubs()).items():
        if not check:
            path.write_text(text)
        elif not path.exists() or path.read_text() != text:
            sys.exit(f"{path.relative_to(ROOT)} is out of date: run `make stubs`")


if __name__ == "__main__":
    main()
