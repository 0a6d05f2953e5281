#pragma once

#include <absl/status/status.h>

#include <filesystem>
#include <string>
#include <vector>

#include "dsv/v1/key_rule.pb.h"

namespace dsv {

// One key of a job file, which is a protobuf field with a KeyRule option that gives its default and
// limits. A key that holds other keys is a section. Methods take the message that holds the field.
class JobKey {
 public:
  using Message = google::protobuf::Message;

  // The keys at the top of a job file.
  static std::vector<JobKey> TopLevel();
  // Every key that is not a section, in the order of declaration.
  static std::vector<JobKey> AllLeaves();

  // The key's full name, such as "sparsity.density".
  const std::string& name() const { return name_; }
  const google::protobuf::FieldDescriptor* field() const { return field_; }
  const v1::KeyRule& rule() const;
  bool is_section() const { return field_->message_type() != nullptr; }
  bool is_list() const { return field_->is_repeated(); }
  bool is_text() const;
  // A section's keys; none for any other key.
  std::vector<JobKey> Children() const;
  // Returns the messages that hold a section's keys: one message, or one per item if it is a list.
  std::vector<const Message*> Sections(const Message& holder) const;
  std::vector<Message*> MutableSections(Message& holder) const;

  // Describes the allowed values, as in "a whole number from 1 to 256".
  std::string Allowed() const;
  // Returns the error "<name> is <what>; allowed: <Allowed()>".
  absl::Status Refuse(const std::string& what) const;

  // Parses `text` as in a job file, and sets the key or appends to its list.
  absl::Status Assign(const std::string& text, Message& holder) const;
  // Returns the key's values as a job file writes them, or nothing if the key is absent.
  std::vector<std::string> Values(const Message& holder) const;
  // Checks the key's values against its KeyRule.
  absl::Status Check(const Message& holder) const;

 private:
  JobKey(const google::protobuf::FieldDescriptor* field, const std::string& prefix);
  static std::vector<JobKey> KeysOf(const google::protobuf::Descriptor* type,
                                    const std::string& prefix);
  absl::Status CheckValue(const std::string& value) const;

  const google::protobuf::FieldDescriptor* field_;
  std::string name_;
};

// Quotes a user's text for an error message, making it printable and truncating it.
std::string QuoteValue(const std::string& text);

// `path` made absolute from `base`, with a leading "~/" expanded and no trailing slash.
std::filesystem::path ResolvePath(const std::string& path, const std::filesystem::path& base);

}  // namespace dsv
