"""The protobuf messages that the Tinker SDK exchanges, described by their field numbers."""

from typing import Any

import zstandard
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from pissa_serve.clients.errors import InvalidRequestError, TooLargeError

MEDIA_TYPE = "application/x-protobuf"

# Each field is `number name type`, with * for a repeated one. On the wire a map is a list of key-value messages and an
# enum is an integer. A request's nested messages are taken as bytes, so that each level is counted before it is parsed.
_MESSAGES = {
    "PassRequest": "1 model_id string, 2 seq_id int32, 3 data bytes*, 4 loss_fn string, 5 numbers bytes*, "
    "6 forward_only bool, 7 config bytes*, 8 head_losses bytes*",
    "NumberEntry": "1 key string, 2 value double",
    "Entry": "1 key string, 2 value bytes",
    "ConfigValue": "1 number double, 2 text string",
    "Datum": "1 chunks bytes*, 2 inputs bytes*, 3 input_spans bytes*, 4 target_spans bytes*, "
    "5 head_loss_fn_inputs bytes*",
    "Chunk": "1 encoded_text bytes, 2 image bytes, 3 dmel bytes, 4 image_asset_pointer bytes",
    "Text": "1 tokens bytes",
    "Tensor": "1 dense bytes, 2 sparse_csr bytes, 3 dtype int32, 4 shape int64*",
    "Csr": "1 values bytes, 2 row_starts bytes, 3 columns bytes",
    "PassOutput": "1 output_type string, 2 records Record*, 3 metrics NumberEntry*",
    "Record": "2 fields BatchEntry*, 3 num_datums int64",
    "BatchEntry": "1 key string, 2 value Batch",
    "Batch": "1 data bytes, 2 offsets bytes, 3 dtype int32, 4 trailing_shape int64*",
    "SampleOutput": "1 sequences Sequence*, 2 prompt_logprobs bytes, 3 prompt_top TopK, 4 cached int32, "
    "5 targets Scores",
    "Scores": "1 dense bytes, 2 sparse_csr Csr, 3 dtype int32, 4 shape int64*",
    "Sequence": "1 stop_reason int32, 2 tokens bytes, 3 logprobs bytes, 4 top TopK",
    "TopK": "1 tokens bytes, 2 logprobs bytes, 3 k uint32, 4 length uint32",
}


def _message_classes() -> dict[str, Any]:
    """Not the SDK's classes, which parse all levels at once, nor protoc's, which tie us to one protobuf release."""
    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="pissa_tinker.proto", syntax="proto3")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for number, field_name, kind in map(str.split, fields.split(",")):
            label = kinds.LABEL_REPEATED if kind.endswith("*") else kinds.LABEL_OPTIONAL
            field = message.field.add(name=field_name, number=int(number), label=label)
            if (kind := kind.rstrip("*")) in _MESSAGES:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = kinds.Type.Value(f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {name: message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in _MESSAGES}


_CLASSES = _message_classes()


def encode(name: str, **fields: Any) -> bytes:
    """Nested messages are given as dictionaries."""
    encoded: bytes = _CLASSES[name](**fields).SerializeToString()
    return encoded


def decode(name: str, encoded: bytes) -> Any:
    """A field that is not described here could be a newer client's setting, so it is refused."""
    try:
        message = _CLASSES[name].FromString(encoded)
    except (DecodeError, UnicodeDecodeError):
        raise InvalidRequestError(f"The body is not valid protobuf: a {name} message is malformed.") from None
    if len(unknown := UnknownFieldSet(message)):
        raise InvalidRequestError(f"Field {unknown[0].field_number} of the message {name} is not supported.")
    return message


def decompressed(body: bytes, encoding: str, limit: int) -> bytes:
    if (encoding := encoding.strip().lower()) in ("", "identity"):
        return body
    if encoding != "zstd":
        raise InvalidRequestError(f"The Content-Encoding {encoding[:50]!r} is not supported, only zstd.")
    try:
        # A frame that states its size gets that much memory, whatever max_output_size says.
        if zstandard.frame_content_size(body) > limit:
            raise TooLargeError(f"Once decompressed, the body is larger than the limit of {limit:,} bytes.")
        return zstandard.ZstdDecompressor().decompress(body, max_output_size=limit, allow_extra_data=False)
    except zstandard.ZstdError:
        raise InvalidRequestError(f"The body is not one zstd frame that holds at most {limit:,} bytes.") from None
