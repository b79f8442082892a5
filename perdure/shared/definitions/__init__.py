"""The definitions that the user-facing decorators create and that the roles read."""

from perdure.shared.definitions.activities import ActivityDefinition as ActivityDefinition
from perdure.shared.definitions.activities import CallOptions as CallOptions
from perdure.shared.definitions.activities import check_limit as check_limit
from perdure.shared.definitions.activities import create_named_activity as create_named_activity
from perdure.shared.definitions.activities import define_activity as define_activity
from perdure.shared.definitions.handlers import Handler as Handler
from perdure.shared.definitions.handlers import QueryMethod as QueryMethod
from perdure.shared.definitions.handlers import SignalMethod as SignalMethod
from perdure.shared.definitions.handlers import UpdateMethod as UpdateMethod
from perdure.shared.definitions.handlers import query as query
from perdure.shared.definitions.handlers import resolve_handler as resolve_handler
from perdure.shared.definitions.handlers import signal as signal
from perdure.shared.definitions.handlers import update as update
from perdure.shared.definitions.options import Duration as Duration
from perdure.shared.definitions.options import Limit as Limit
from perdure.shared.definitions.options import Retry as Retry
from perdure.shared.definitions.options import to_ms as to_ms
from perdure.shared.definitions.workflows import Startable as Startable
from perdure.shared.definitions.workflows import WorkflowClass as WorkflowClass
from perdure.shared.definitions.workflows import WorkflowDefinition as WorkflowDefinition
from perdure.shared.definitions.workflows import WorkflowFunction as WorkflowFunction
from perdure.shared.definitions.workflows import define_task as define_task
from perdure.shared.definitions.workflows import define_workflow as define_workflow
from perdure.shared.definitions.workflows import prepare_start as prepare_start
from perdure.shared.definitions.workflows import resolve_workflow as resolve_workflow
from perdure.shared.protocol.limits import check_priority as check_priority
