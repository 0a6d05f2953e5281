#include "common/job/job_key.h"

#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_replace.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <cstdlib>
#include <limits>
#include <optional>

#include "common/system/printable.h"
#include "common/system/status_macros.h"
#include "dsv/v1/job_spec.pb.h"

namespace dsv {
namespace {

namespace fs = std::filesystem;
using google::protobuf::EnumValueDescriptor;
using google::protobuf::Reflection;
using Field = google::protobuf::FieldDescriptor;

constexpr size_t kMaxTextBytes = 4096;

size_t MaxListSize(const v1::KeyRule& rule) { return rule.has_max_items() ? rule.max_items() : 64; }

// Returns the shortest text that parses back to the same number.
std::string SpellNumber(double number) {
  if (std::abs(number) < 1e15 && number == std::trunc(number)) {
    return absl::StrCat(static_cast<int64_t>(number));
  }
  std::array<char, 32> digits;
  return {digits.begin(), std::to_chars(digits.begin(), digits.end(), number).ptr};
}

// Strips the enum's prefix, which is found from its zero value, PREFIX_UNSPECIFIED.
std::string SpellEnum(const EnumValueDescriptor* value) {
  const size_t prefix = value->type()->value(0)->name().rfind('_') + 1;
  return absl::AsciiStrToLower(value->name().substr(prefix));
}

std::vector<std::string> Choices(const JobKey& key) {
  std::vector<std::string> choices(key.rule().one_of().begin(), key.rule().one_of().end());
  if (const auto* type = key.field()->enum_type(); type != nullptr && choices.empty()) {
    for (int i = 1; i < type->value_count(); ++i) choices.push_back(SpellEnum(type->value(i)));
  }
  return choices;
}

std::optional<double> ParseNumber(const std::string& text) {
  double number = 0;
  if (!absl::SimpleAtod(absl::StrReplaceAll(text, {{"_", ""}}), &number)) return std::nullopt;
  return std::isfinite(number) ? std::optional(number) : std::nullopt;
}

// Also accepts 10_000, 1e4 and 10.0. Rejects 1.000, because some locales write a thousand that way.
template <typename Integer>
std::optional<Integer> ParseInteger(const std::string& text) {
  if (Integer whole = 0; absl::SimpleAtoi(text, &whole)) return whole;
  constexpr double kLargestExact = 0x1p53;
  const double limit = std::min<double>(kLargestExact, std::numeric_limits<Integer>::max());
  const std::optional<double> number = ParseNumber(text);
  if (!number || *number != std::trunc(*number) || std::abs(*number) >= limit ||
      text.ends_with(".000")) {
    return std::nullopt;
  }
  return static_cast<Integer>(*number);
}

std::optional<bool> ParseBool(const std::string& text) {
  const std::string word = absl::AsciiStrToLower(text);
  if (word == "true" || word == "yes" || word == "on") return true;
  if (word == "false" || word == "no" || word == "off") return false;
  return std::nullopt;
}

std::optional<int> ParseEnum(const Field* field, const std::string& text) {
  const std::string word = absl::StrReplaceAll(absl::AsciiStrToLower(text), {{"-", "_"}});
  for (int i = 1; i < field->enum_type()->value_count(); ++i) {
    const EnumValueDescriptor* value = field->enum_type()->value(i);
    if (SpellEnum(value) == word) return value->number();
  }
  return std::nullopt;
}

std::string DescribeBounds(const v1::KeyRule& rule) {
  if (rule.has_min() && rule.has_max()) {
    return absl::StrCat(" from ", SpellNumber(rule.min()), " to ", SpellNumber(rule.max()));
  }
  std::vector<std::string> bounds;
  if (rule.has_min()) bounds.push_back("at least " + SpellNumber(rule.min()));
  if (rule.has_above()) bounds.push_back("above " + SpellNumber(rule.above()));
  if (rule.has_max()) bounds.push_back("at most " + SpellNumber(rule.max()));
  if (rule.has_below()) bounds.push_back("below " + SpellNumber(rule.below()));
  return bounds.empty() ? "" : ", " + absl::StrJoin(bounds, " and ");
}

bool WithinBounds(double number, const v1::KeyRule& rule) {
  return (!rule.has_min() || number >= rule.min()) &&
         (!rule.has_above() || number > rule.above()) &&
         (!rule.has_max() || number <= rule.max()) && (!rule.has_below() || number < rule.below());
}

std::string DescribeValue(const JobKey& key) {
  if (const auto choices = Choices(key); !choices.empty()) return absl::StrJoin(choices, ", ");
  switch (key.field()->cpp_type()) {
    case Field::CPPTYPE_BOOL:
      return "true, false";
    case Field::CPPTYPE_STRING:
      return absl::StrCat(key.rule().path() ? "a path" : "text", " of at most ", kMaxTextBytes,
                          " bytes of UTF-8");
    case Field::CPPTYPE_DOUBLE:
      return "a number" + DescribeBounds(key.rule());
    default:
      return "a whole number" + DescribeBounds(key.rule());
  }
}

std::string SpellValue(const JobKey::Message& holder, const Field* field, int index) {
  const Reflection* reflection = holder.GetReflection();
  const auto get = [&](auto single, auto repeated) {
    return field->is_repeated() ? (reflection->*repeated)(holder, field, index)
                                : (reflection->*single)(holder, field);
  };
  switch (field->cpp_type()) {
    case Field::CPPTYPE_INT32:
      return absl::StrCat(get(&Reflection::GetInt32, &Reflection::GetRepeatedInt32));
    case Field::CPPTYPE_INT64:
      return absl::StrCat(get(&Reflection::GetInt64, &Reflection::GetRepeatedInt64));
    case Field::CPPTYPE_DOUBLE:
      return SpellNumber(get(&Reflection::GetDouble, &Reflection::GetRepeatedDouble));
    case Field::CPPTYPE_BOOL:
      return get(&Reflection::GetBool, &Reflection::GetRepeatedBool) ? "true" : "false";
    case Field::CPPTYPE_ENUM: {
      const int number = get(&Reflection::GetEnumValue, &Reflection::GetRepeatedEnumValue);
      const EnumValueDescriptor* value = field->enum_type()->FindValueByNumber(number);
      return value != nullptr ? SpellEnum(value) : absl::StrCat(number);
    }
    default:
      return get(&Reflection::GetString, &Reflection::GetRepeatedString);
  }
}

}  // namespace

JobKey::JobKey(const Field* field, const std::string& prefix)
    : field_(field), name_(prefix + field->name()) {}

std::vector<JobKey> JobKey::KeysOf(const google::protobuf::Descriptor* type,
                                   const std::string& prefix) {
  std::vector<JobKey> keys;
  keys.reserve(type->field_count());
  for (int i = 0; i < type->field_count(); ++i) keys.push_back(JobKey(type->field(i), prefix));
  return keys;
}

std::vector<JobKey> JobKey::TopLevel() { return KeysOf(v1::JobSpec::descriptor(), ""); }

std::vector<JobKey> JobKey::Children() const {
  return is_section() ? KeysOf(field_->message_type(), name_ + ".") : std::vector<JobKey>();
}

std::vector<const JobKey::Message*> JobKey::Sections(const Message& holder) const {
  const Reflection* reflection = holder.GetReflection();
  if (!is_list()) return {&reflection->GetMessage(holder, field_)};
  std::vector<const Message*> items(reflection->FieldSize(holder, field_));
  for (int i = 0; i < std::ssize(items); ++i) {
    items[i] = &reflection->GetRepeatedMessage(holder, field_, i);
  }
  return items;
}

std::vector<JobKey::Message*> JobKey::MutableSections(Message& holder) const {
  const Reflection* reflection = holder.GetReflection();
  if (!is_list()) return {reflection->MutableMessage(&holder, field_)};
  std::vector<Message*> items(reflection->FieldSize(holder, field_));
  for (int i = 0; i < std::ssize(items); ++i) {
    items[i] = reflection->MutableRepeatedMessage(&holder, field_, i);
  }
  return items;
}

std::vector<JobKey> JobKey::AllLeaves() {
  std::vector<JobKey> leaves;
  const auto collect = [&](const auto& self, const std::vector<JobKey>& keys) -> void {
    for (const JobKey& key : keys) {
      if (!key.is_section()) leaves.push_back(key);
      self(self, key.Children());
    }
  };
  collect(collect, TopLevel());
  return leaves;
}

const v1::KeyRule& JobKey::rule() const { return field_->options().GetExtension(v1::rule); }

bool JobKey::is_text() const { return field_->cpp_type() == Field::CPPTYPE_STRING; }

std::string JobKey::Allowed() const {
  const std::string each =
      is_list() ? absl::StrCat("a list of at most ", MaxListSize(rule()), ", each ") : "";
  if (!is_section()) return each + DescribeValue(*this);
  std::vector<std::string> names;
  for (const JobKey& child : Children()) names.push_back(child.field()->name());
  return each + "a section with the keys " + absl::StrJoin(names, ", ");
}

absl::Status JobKey::Refuse(const std::string& what) const {
  return Invalid(name_, " is ", what, "; allowed: ", Allowed());
}

absl::Status JobKey::Assign(const std::string& text, Message& holder) const {
  const auto put = [&](const auto& value, auto set, auto add) {
    if (!value) return Refuse(QuoteValue(text));
    (holder.GetReflection()->*(is_list() ? add : set))(&holder, field_, *value);
    return absl::OkStatus();
  };
  switch (field_->cpp_type()) {
    case Field::CPPTYPE_INT32:
      return put(ParseInteger<int32_t>(text), &Reflection::SetInt32, &Reflection::AddInt32);
    case Field::CPPTYPE_INT64:
      return put(ParseInteger<int64_t>(text), &Reflection::SetInt64, &Reflection::AddInt64);
    case Field::CPPTYPE_DOUBLE:
      return put(ParseNumber(text), &Reflection::SetDouble, &Reflection::AddDouble);
    case Field::CPPTYPE_BOOL:
      return put(ParseBool(text), &Reflection::SetBool, &Reflection::AddBool);
    case Field::CPPTYPE_ENUM:
      return put(ParseEnum(field_, text), &Reflection::SetEnumValue, &Reflection::AddEnumValue);
    case Field::CPPTYPE_STRING: {
      const std::string word = rule().one_of().empty() ? text : absl::AsciiStrToLower(text);
      return put(std::optional(word), &Reflection::SetString, &Reflection::AddString);
    }
    default:
      return Refuse(QuoteValue(text));
  }
}

std::vector<std::string> JobKey::Values(const Message& holder) const {
  const Reflection* reflection = holder.GetReflection();
  std::vector<std::string> values(is_list() ? reflection->FieldSize(holder, field_)
                                            : reflection->HasField(holder, field_));
  for (size_t i = 0; i < values.size(); ++i) {
    values[i] = SpellValue(holder, field_, static_cast<int>(i));
  }
  return values;
}

absl::Status JobKey::Check(const Message& holder) const {
  if (is_section()) {
    const size_t items = Sections(holder).size();
    return items > MaxListSize(rule()) ? Refuse(absl::StrCat("a list of ", items))
                                       : absl::OkStatus();
  }
  const std::vector<std::string> values = Values(holder);
  if (values.size() > MaxListSize(rule())) return Refuse(absl::StrCat("a list of ", values.size()));
  for (const std::string& value : values) DSV_RETURN_IF_ERROR(CheckValue(value));
  return absl::OkStatus();
}

absl::Status JobKey::CheckValue(const std::string& value) const {
  bool allowed = true;
  if (const std::vector<std::string> choices = Choices(*this); !choices.empty()) {
    allowed = std::ranges::find(choices, value) != choices.end();
  } else if (is_text()) {
    allowed = value.size() <= kMaxTextBytes && IsUtf8(value) && value.find('\0') == value.npos;
  } else if (field_->cpp_type() != Field::CPPTYPE_BOOL) {
    const std::optional<double> number = ParseNumber(value);
    allowed = number && WithinBounds(*number, rule());
  }
  return allowed ? absl::OkStatus() : Refuse(QuoteValue(value));
}

std::string QuoteValue(const std::string& text) {
  constexpr size_t kMaxShown = 200;
  return absl::StrCat("'", Printable(text.substr(0, kMaxShown)),
                      text.size() > kMaxShown ? "...'" : "'");
}

fs::path ResolvePath(const std::string& path, const fs::path& base) {
  const char* home = std::getenv("HOME");
  const bool in_home = home != nullptr && (path == "~" || path.starts_with("~/"));
  std::error_code error;
  fs::path resolved = fs::absolute(in_home ? fs::path(home + path.substr(1)) : base / path, error);
  // Resolve symbolic links only if the path has "..", whose meaning depends on them. Otherwise keep
  // the links, since they may be what gives shared storage the same path on every machine.
  if (std::find(resolved.begin(), resolved.end(), "..") != resolved.end()) {
    if (fs::path real = fs::weakly_canonical(resolved, error); !error) resolved = std::move(real);
  }
  resolved = resolved.lexically_normal();
  return resolved.has_filename() ? resolved : resolved.parent_path();
}

}  // namespace dsv
