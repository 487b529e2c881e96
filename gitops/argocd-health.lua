-- Argo CD's health check for a TrainingJob. docs/gitops.md says where it goes.
local status = obj.status
if status == nil or status.phase == nil or status.observedGeneration ~= obj.metadata.generation then
  return {status = "Progressing", message = "Waiting for the operator."}
end

if status.refusedEdit ~= nil then
  return {status = "Degraded", message = "The edit was refused. " .. status.refusedEdit.message}
end

-- A sync must not wait days for a job that is doing what it was asked to.
local health = {Running = "Healthy", Succeeded = "Healthy", Suspended = "Suspended", Failed = "Degraded"}
return {status = health[status.phase] or "Progressing", message = status.message}
