"""Jobs that exist only as records."""

from pissa_serve.service.records.jobs import JobRecords
from pissa_serve.service.records.tables import JobRow, new_id


def records_with(settings, database, **limits):
    return JobRecords(settings.model_copy(update=limits), database)


def job(tenant="ann", *, ranks=1, place=None, key=None, size=0, model="/model"):
    job_id = new_id("job")
    request = {"model": str(model), "rank": 2, "output": str(place or f"/{job_id}")}
    own = {"idempotency_key": key, "place": request["output"], "ranks": ranks, "size": size}
    return JobRow(id=job_id, tenant=tenant, submitted={}, request=request, **own)
