"""The refusal of a list that is too long, in the words of what it holds."""

from typing import Any

from pydantic import ValidationError, ValidatorFunctionWrapHandler, WrapValidator

from batchfeed.errors import InvalidArgument


def counted_as(plural: str) -> WrapValidator:
    """Goes after the `Field(max_length=...)` that sets the limit."""

    def validate(value: object, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValidationError as error:
            problem = error.errors()[0]
            if problem["type"] != "too_long" or problem["loc"]:
                raise
            count = problem["ctx"]["actual_length"] or "the"  # An iterator is not read to its end.
            raise InvalidArgument(f"{count} {plural} are over the limit of {problem['ctx']['max_length']}") from None

    return WrapValidator(validate)
