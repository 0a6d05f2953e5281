#include "common/rpc/metrics_page.h"

#include <prometheus/text_serializer.h>

#include <algorithm>

#include "common/system/version.h"

namespace dsv::rpc {

MetricsPage::MetricsPage(const std::string& program) {
  Gauge("build_info", "The program and its release.", 1,
        {{"program", program}, {"version", std::string(Version())}});
}

void MetricsPage::Gauge(const std::string& name, const std::string& help, double value,
                        const Labels& labels) {
  Add(name, help, prometheus::MetricType::Gauge, labels).gauge.value = value;
}

void MetricsPage::Counter(const std::string& name, const std::string& help, double value,
                          const Labels& labels) {
  Add(name, help, prometheus::MetricType::Counter, labels).counter.value = value;
}

std::string MetricsPage::Serialize() const {
  return prometheus::TextSerializer().Serialize(families_);
}

prometheus::ClientMetric& MetricsPage::Add(const std::string& name, const std::string& help,
                                           prometheus::MetricType type, const Labels& labels) {
  const std::string full_name = "dsv_" + name;
  auto family = std::ranges::find(families_, full_name, &prometheus::MetricFamily::name);
  if (family == families_.end()) family = families_.insert(family, {full_name, help, type});
  prometheus::ClientMetric& metric = family->metric.emplace_back();
  for (const auto& [key, value] : labels) metric.label.push_back({key, value});
  return metric;
}

}  // namespace dsv::rpc
