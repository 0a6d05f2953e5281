#pragma once

#include <prometheus/metric_family.h>

#include <map>
#include <string>
#include <vector>

namespace dsv::rpc {

// One response to a Prometheus scrape. It is built from the current state, so a job's or GPU's
// series disappear when the job or GPU does. Names get the prefix "dsv_".
class MetricsPage {
 public:
  using Labels = std::map<std::string, std::string>;

  // Starts with dsv_build_info.
  explicit MetricsPage(const std::string& program);

  void Gauge(const std::string& name, const std::string& help, double value,
             const Labels& labels = {});
  void Counter(const std::string& name, const std::string& help, double value,
               const Labels& labels = {});

  // Returns the page in Prometheus's text format.
  std::string Serialize() const;

 private:
  prometheus::ClientMetric& Add(const std::string& name, const std::string& help,
                                prometheus::MetricType type, const Labels& labels);

  std::vector<prometheus::MetricFamily> families_;
};

}  // namespace dsv::rpc
