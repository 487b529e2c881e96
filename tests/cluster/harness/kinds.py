"""The kinds of child, as the controllers around the operator know them."""

from trainmaster.kube import JOBS, Resource

PYTORCH_JOBS = Resource("kubeflow.org/v1", "pytorchjobs", "PyTorchJob")
JOBSETS = Resource("jobset.x-k8s.io/v1alpha2", "jobsets", "JobSet")
CHILDREN = {"job": JOBS, "pytorchjob": PYTORCH_JOBS, "jobset": JOBSETS}
FRAMEWORKS = {"job": "batch/job", "pytorchjob": "kubeflow.org/pytorchjob", "jobset": "jobset.x-k8s.io/jobset"}
