"""Ways to run one step of a recorded scenario. Tensors are {"dtype", "shape", "values"}."""

import asyncio

import numpy as np

from batchfeed.errors import BatchfeedError
from batchfeed.protocol import Wait
from batchfeed.wire import binary_records, problems


def to_array(tensor):
    dtype = object if tensor["dtype"] == "string" else tensor["dtype"]
    return np.array(tensor["values"], dtype).reshape(tensor["shape"])


def to_tensor(array):
    values = [value.decode() if isinstance(value, bytes) else value for value in array.ravel().tolist()]
    return {
        "dtype": "string" if array.dtype == object else array.dtype.name,
        "shape": list(array.shape),
        "values": values,
    }


class PythonDriver:
    def __init__(self, make):
        self._make = make

    async def create(self, spec):
        self.queue = await self._make(**spec)

    async def waiting(self):
        return len((await self.queue.info()).waiters)

    async def run(self, step):
        queue, op = self.queue, step["op"]
        if op in ("enqueue", "enqueue_many"):
            return await self._enqueue(op, step["components"])
        if op == "close":
            return await queue.close(step["cancel_pending_enqueues"])
        result = await getattr(queue, op)(*([step["n"]] if "n" in step else []))
        return result if op in ("size", "is_closed") else [to_tensor(array) for array in result.values()]

    async def _enqueue(self, op, tensors):
        components = self.queue.components
        arrays = [to_array(tensor) for tensor in tensors]
        names = [component.name for component in components] + ["extra"] * len(tensors)
        if any(tensor["dtype"] != component.dtype for tensor, component in zip(tensors, components, strict=False)):
            # The recordings are of TensorFlow's raw ops. Our Python API, like TensorFlow's, casts before it gets
            # there, so a wrong dtype is handed to the layer that takes typed tensors.
            backend = self.queue._context.backend
            typed = {
                name: array[None] if op == "enqueue" else array for name, array in zip(names, arrays, strict=False)
            }
            await backend.enqueue(binary_records.from_tensors(backend.components, typed), None, Wait())
        elif op == "enqueue":
            await self.queue.enqueue(arrays)
        else:
            await self.queue.enqueue_many(dict(zip(names, arrays, strict=False)))


class JsonDriver:
    """Plain HTTP and JSON, where `enqueue_many` is a list of records."""

    def __init__(self, http):
        self._http = http

    async def _call(self, method, route, body=None):
        connection = self._http.begin(method, f"q{route}", body)
        readable, loop = asyncio.Event(), asyncio.get_running_loop()
        loop.add_reader(connection.sock, readable.set)
        try:
            await readable.wait()
        finally:
            loop.remove_reader(connection.sock)
            if not readable.is_set():
                connection.close()
        answer = self._http.finish(connection)
        if answer.status >= 400:
            raise problems.read(answer.body)
        return answer.json

    async def create(self, spec):
        self._components = (await self._call("PUT", "", spec))["spec"]["components"]

    async def waiting(self):
        return len((await self._call("GET", ""))["waiters"])

    async def run(self, step):
        op = step["op"]
        if op in ("size", "is_closed"):
            return (await self._call("GET", ""))[op.removeprefix("is_")]
        if op == "close":
            await self._call("POST", f"/close?cancel_pending_enqueues={step['cancel_pending_enqueues']}")
        elif op == "enqueue":
            await self._call("POST", "/enqueue", {"records": [step["components"]]})
        elif op == "enqueue_many":
            await self._enqueue_many([to_array(tensor) for tensor in step["components"]])
        else:
            query = "" if op == "dequeue" else f"?n={step['n']}&up_to={op == 'dequeue_up_to'}"
            answer = await self._call("POST", f"/dequeue{query}")
            values = answer["record" if op == "dequeue" else "batch"]
            return [
                {
                    "dtype": component["dtype"],
                    "shape": answer["shapes"][component["name"]],
                    "values": np.array(values[component["name"]], object).ravel().tolist(),
                }
                for component in self._components
            ]
        return None

    async def _enqueue_many(self, arrays):
        longest = max(map(len, arrays))
        records = [[to_tensor(array[row, ...]) for array in arrays if row < len(array)] for row in range(longest)]
        await self._call("POST", "/enqueue", {"records": records})

    @staticmethod
    def can_express(step):
        """An empty list of records has no shape that could be wrong."""
        empty = step["op"] == "enqueue_many" and not any(tensor["shape"][0] for tensor in step["components"])
        return not (empty and step.get("expect"))


async def outcome(call):
    try:
        return await call
    except BatchfeedError as error:
        return {"error": "cancelled" if error.code == "queue_closed" else error.code}
