package rangefile

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"safe-ipam/internal/text"
)

// maxEntry bounds one entry, which the decoder holds whole. One of Azure's networks lists each interface in it.
const maxEntry = 16 << 20

// A listing is JSON that is being read into a list, one entry at a time.
type listing struct {
	list    *list
	input   *jsonInput
	decoder *json.Decoder
	entries int
	// lastPage is from the last reply.
	lastPage page
}

// A page has the fields by which a reply says that there are more.
type page struct {
	Count           int
	Next, NextToken string
}

// readJSON reads one reply, or several in a row.
func readJSON(l *list, content io.Reader) error {
	input := &jsonInput{Reader: content}
	j := &listing{list: l, input: input, decoder: json.NewDecoder(input)}
	for {
		start, err := j.decoder.Token()
		if errors.Is(err, io.EOF) {
			break
		}
		if err == nil {
			err = j.readReply(start)
		}
		if err != nil {
			return j.explain(err)
		}
	}
	if j.lastPage.Next != "" || j.lastPage.NextToken != "" || j.lastPage.Count > j.entries {
		return fmt.Errorf(
			"it is one page of several, with only %d of the entries; export all of them, or append the other pages to this file", j.entries)
	}
	return nil
}

func (j *listing) explain(err error) error {
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return errors.New("its JSON breaks off, as if it were half written; export it again")
	}
	unread, _ := io.ReadAll(j.decoder.Buffered())
	if _, isSyntax := errors.AsType[*json.SyntaxError](err); isSyntax {
		unread = bytes.TrimLeft(unread, " \t\r\n")
		err = fmt.Errorf("what starts there is not valid JSON (%w); export it again", err)
	}
	return onLine(1+j.input.lineBreaks-bytes.Count(unread, []byte("\n")), err)
}

func (j *listing) readReply(start json.Token) error {
	j.lastPage = page{}
	switch start {
	case json.Delim('['):
		return j.readArray()
	case json.Delim('{'):
		return j.readObject()
	}
	prefix, _ := start.(string)
	return j.addEntry(entry{Prefix: prefix})
}

// readArray reads the entries after an opening bracket.
func (j *listing) readArray() error {
	var raw json.RawMessage
	for j.decoder.More() {
		if err := j.decoder.Decode(&raw); err != nil {
			return err
		}
		if err := j.readEntry(raw); err != nil {
			return err
		}
	}
	_, err := j.decoder.Token()
	return err
}

// readObject reads what follows an opening brace.
// An object is one entry, or a page that wraps its entries, as NetBox's and AWS's do.
func (j *listing) readObject() error {
	wrappers := []string{"results", "vpcs", "subnets"}
	isPage := false
	others := []byte("{") // the members that wrap no entries
	for j.decoder.More() {
		token, err := j.decoder.Token()
		if err != nil {
			return err
		}
		name, _ := token.(string)
		if strings.EqualFold(name, "addressSpace") {
			wrappers = nil // One of Azure's networks has subnets too.
		}
		if slices.Contains(wrappers, strings.ToLower(name)) {
			isPage = true
			err = j.readWrapped()
		} else {
			others, err = j.appendMember(others, name)
		}
		if err != nil {
			return err
		}
	}
	if _, err := j.decoder.Token(); err != nil {
		return err
	}
	others = append(bytes.TrimSuffix(others, []byte(",")), '}')
	if isPage {
		return unmarshal(others, &j.lastPage)
	}
	return j.readEntry(others)
}

func (j *listing) readWrapped() error {
	start, err := j.decoder.Token()
	if err != nil {
		return err
	}
	if start != json.Delim('[') {
		return errNoNetwork
	}
	return j.readArray()
}

// appendMember appends the member that the decoder has come to, and a comma.
func (j *listing) appendMember(object []byte, name string) ([]byte, error) {
	var value json.RawMessage
	if err := j.decoder.Decode(&value); err != nil {
		return nil, err
	}
	if len(object)+len(name)+len(value) > maxEntry {
		return nil, errLargeEntry
	}
	key, _ := json.Marshal(name) // No string fails.
	return fmt.Appendf(object, "%s:%s,", key, value), nil
}

func (j *listing) readEntry(raw json.RawMessage) error {
	var e entry
	var err error
	if raw[0] == '"' { // as from the flag --query of aws and az
		err = unmarshal(raw, &e.Prefix)
	} else {
		err = unmarshal(raw, &e)
	}
	if err != nil {
		return err
	}
	return j.addEntry(e)
}

var (
	errNoNetwork = errors.New("it is no network with a range; give NetBox's prefixes, " +
		"or what 'aws ec2 describe-vpcs' or 'describe-subnets', " +
		"'az network vnet list' or 'gcloud compute networks subnets list --format=json' prints")
	errLargeEntry = fmt.Errorf("an entry is larger than the limit of %d MiB; export fewer fields, or check that it is the right file",
		maxEntry>>20)
)

func (j *listing) addEntry(e entry) error {
	j.entries++
	j.input.entrySize = 0
	fields := e.ranges()
	if len(fields) == 0 {
		return fmt.Errorf("entry %d: %w", j.entries, errNoNetwork)
	}
	for _, field := range fields {
		if err := j.addField(field, e.role()); err != nil {
			return fmt.Errorf("entry %d: %w", j.entries, err)
		}
	}
	return nil
}

func (j *listing) addField(field labelled, role role) error {
	if len(field.text) > maxLine {
		return errLongLine
	}
	r := row{mentions: scan(field.text), role: role, label: func(mention) string { return field.label }}
	if len(r.mentions) == 0 {
		return fmt.Errorf("%s is not a range; write it like 10.20.0.0/16", text.Quote(field.text))
	}
	return r.addTo(j.list)
}

// jsonInput stands between the file and the decoder, which counts no lines and would buffer an entry of any size.
type jsonInput struct {
	io.Reader
	lineBreaks int
	// entrySize counts the bytes that were read since the last entry.
	entrySize int
}

func (in *jsonInput) Read(p []byte) (int, error) {
	if in.entrySize > maxEntry {
		return 0, errLargeEntry
	}
	// After each read the decoder goes over all white space again, so short reads would take quadratic time.
	n, err := io.ReadFull(in.Reader, p)
	if errors.Is(err, io.ErrUnexpectedEOF) {
		err = nil
	}
	in.lineBreaks += bytes.Count(p[:n], []byte("\n"))
	in.entrySize += n
	return n, err
}
