"""The FastAPI application."""

from typing import Any, cast

from fastapi import FastAPI
from fastapi.middleware import Middleware

from batchfeed.server import openapi
from batchfeed.server.error_handlers import add_error_handlers
from batchfeed.server.middleware import HeadAsGet, JsonByDefault, RecordOutcome
from batchfeed.server.pages import routes as pages
from batchfeed.server.resources import VERSION, Resources
from batchfeed.server.responses import JsonResponse
from batchfeed.server.route import Route
from batchfeed.server.routes import (
    consumers,
    inputs,
    mixes,
    producers,
    queues,
    readers,
    records,
    rollouts,
    sources,
    status,
    subscriptions,
)

# A request is tried against each route in turn, so the busiest come first.
ROUTERS = [
    each.router
    for each in (
        records,
        consumers,
        producers,
        queues,
        subscriptions,
        rollouts,
        inputs,
        readers,
        sources,
        mixes,
        status,
        pages,
    )
]
ROUTES = [cast(Route, route) for router in ROUTERS for route in router.routes]
assert all(isinstance(route, Route) for route in ROUTES), "only a router with route_class=Route insists on a role"


class App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        return self.openapi_schema or openapi.complete(super().openapi(), ROUTES)


def create_app(resources: Resources) -> FastAPI:
    app = App(
        title="batchfeed",
        version=VERSION,
        description=openapi.INTRODUCTION,
        openapi_tags=openapi.TAGS,
        openapi_url=None,  # A route of our own serves it, because it needs a token.
        generate_unique_id_function=lambda route: route.name,
        separate_input_output_schemas=False,
        default_response_class=JsonResponse,
        responses=openapi.COMMON_PROBLEMS,
        middleware=[Middleware(HeadAsGet), Middleware(RecordOutcome), Middleware(JsonByDefault)],
        redirect_slashes=False,
        telemetry={"tracing": False, "metrics": False, "logs": False},
    )
    app.state.resources = resources
    add_error_handlers(app, ROUTES)
    for router in ROUTERS:
        app.include_router(router)
    return app
