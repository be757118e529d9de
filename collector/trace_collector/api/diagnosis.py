"""The route that says why a job is slow, stuck or dead."""

from fastapi import APIRouter

from trace_collector.analysis.diagnosis.diagnose import diagnose
from trace_collector.analysis.diagnosis.findings import Diagnosis
from trace_collector.api.parameters import TheView

router = APIRouter(tags=["diagnosis"])


@router.get("/runs/{run_id}/diagnosis")
def get_diagnosis(view: TheView) -> Diagnosis:
    """Return the findings, worst first, and each attempt's goodput."""
    return diagnose(view)
