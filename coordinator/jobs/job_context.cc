#include "coordinator/jobs/job_context.h"

#include "common/rpc/protocol.h"
#include "common/system/log.h"
#include "common/system/printable.h"

namespace dsv::coordinator {

void JobContext::Emit(JobRecord& record, v1::JobEvent event) {
  *event.mutable_time() = rpc::ToTimestamp(wall);
  event.set_attempt(record.job().attempt());
  store.AddEvent(record, std::move(event));
}

void JobContext::Warn(JobRecord& record, const std::string& warning) {
  v1::JobEvent event;
  event.set_warning(Abridge(warning));
  LogWarning(event.warning(), {{"job", record.job().job_id()}});
  Emit(record, std::move(event));
}

std::string Abridge(const std::string& text) {
  constexpr size_t kMaxBytes = 8192;
  return Printable(std::string_view(text).substr(0, kMaxBytes)) +
         (text.size() > kMaxBytes ? " [cut]" : "");
}

}  // namespace dsv::coordinator
