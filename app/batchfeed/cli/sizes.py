"""Options that take a number of bytes."""

import typer


def parse_size(text: str) -> int:
    from pydantic import ByteSize, TypeAdapter, ValidationError

    try:
        if size := TypeAdapter(ByteSize).validate_python(text):
            return int(size)
    except ValidationError:
        pass
    raise typer.BadParameter(f"{text!r} is not a size above 0, such as 500MB or 4GiB")
