#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "dsv/v1/job_service.pb.h"

// Formats the API's messages as readable text.
namespace dsv::client {

// "45s", "3m 05s", "2h 10m", "4d 02h".
std::string FormatDuration(double seconds);
// "950", "12.3K", "1.4B".
std::string FormatCount(int64_t count);
// "512 MiB", "79.6 GiB".
std::string FormatBytes(int64_t bytes);
// "1 worker", "2 workers".
std::string Plural(int64_t count, const std::string& noun);
// "running", for JOB_STATE_RUNNING.
std::string StateName(v1::JobState state);
std::string StageName(v1::Stage stage);
// "tiny: 4 blocks of 4 heads, 1.2M parameters, up to 2048 tokens a clip".
std::string DescribeModel(const v1::TrainingStarted& training);

// Returns one line per row, with the columns aligned.
std::vector<std::string> AlignColumns(std::vector<std::vector<std::string>> rows);

std::string FormatLogLine(const v1::LogLine& line);
std::vector<std::string> JobFileLines(const v1::JobSpec& spec);
std::vector<std::string> JobTable(const std::vector<v1::Job>& jobs);
std::vector<std::string> JobDetails(const v1::Job& job);
std::vector<std::string> WorkerTable(const std::vector<v1::Worker>& workers);
// Returns a table of blocks by heads for each statistic, and the reasons for the parallel layout.
std::vector<std::string> SparsityTables(const v1::JobSparsity& sparsity);
// "mean density 0.125 over 16 heads (from 0.031 to 0.344), ...". The snapshot must have a head.
std::string SummarizeHeads(const v1::SparsitySnapshot& snapshot);

}  // namespace dsv::client
