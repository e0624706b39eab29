"""What requests may hold, and how much of it. A row's keys are checked by the model that reads it."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

MOST_BYTES = 4 * 2**20
MOST_CONNECTIONS = 512
# The memory for a row's Shapley values grows with the square of its entries.
MOST_EXPLAINED_ENTRIES = 2_000

Record = dict[str, Any]
Id = str | int


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class Predict(Body):
    """Predict each row, with the columns of predictions.parquet."""

    rows: list[Record] = Field(min_length=1, max_length=10_000)
    events: list[Record] | None = Field(None, description="For a model fitted with --events, these rows'.")


class Explain(Predict):
    """Share each prediction among its row's entries, with the lines of `pvdask explain`."""

    rows: list[Record] = Field(min_length=1, max_length=100)
    target: str | None = Field(None, description="Of a run with several targets, only this one.")
    label: Id | bool | None = Field(None, description="The class to explain. Default: the positive one.")
    effort: float = Field(1, gt=0, le=4, description="Scales the time, and so the accuracy.")


class Ask(Predict):
    """Rank each row's missing entries by the loss that they would save, with the lines of `pvdask ask`."""

    rows: list[Record] = Field(min_length=1, max_length=1_000)
    target: str | None = Field(None, description="Of a run with several targets, only this one.")
    costs: dict[str, Annotated[float, Field(gt=0, allow_inf_nan=False)]] = Field(
        {}, description="By column, or by a panel such as 'hdl,ldl'. Default: 1 each."
    )
    top: int | None = Field(None, ge=1, description="At most so many entries or panels a row.")
    min_gain: float = Field(0, ge=0, description="Ask only for what saves more for each unit of cost.")


class Event(Body):
    item: Id = Field(description="An id or a title.")
    rating: float | None = Field(
        None, gt=-1e30, lt=1e30, description="Or a count. Without one, the item was liked."
    )
    time: str | float | None = Field(None, description="A time such as 2024-01-31 18:30, or Unix seconds.")


class Recommend(Body):
    """List one user's best items, with the columns of recommendations.parquet."""

    user: Id | None = Field(None, description="One whose events are known.")
    events: list[Event] = Field([], max_length=10_000, description="They add to what is known of the user.")
    attributes: dict[str, str | float | bool | None] = Field({}, description="For a user with no history.")
    top: int = Field(10, ge=1, le=1_000)
    items: list[Id] | None = Field(None, description="List only these.")
    exclude: list[Id] | None = Field(None, description="Never list these.")
